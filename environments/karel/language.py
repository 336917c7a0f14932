"""Karel's `Language` on tensors. Compiled modules are imported on first use, because importing numba is slow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.environments.karel import syntax
from tasksuite.environments.karel.opcodes import DEPTH_CHANGES, stack_programs
from tasksuite.protocol.priors import Language


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().contiguous().numpy()


def _validate_grids(grids: Tensor) -> None:
    """Check the dtype and the shape here, because compiled code does not check bounds."""
    side = grids.shape[-1]
    if grids.dtype != torch.int8 or grids.shape[-3:] != (2, side, side):
        raise UsageError(f"Grids must be int8 with shape [..., 2, side, side]; got {grids.dtype} {list(grids.shape)}.")


@dataclass(frozen=True)
class KarelLanguage(Language):
    """The parser, printer, interpreter and enumerator of Karel programs, which are uint8 tensors of opcodes."""

    nesting = tuple(DEPTH_CHANGES.tolist())

    def parse(self, sources: str | Sequence[str]) -> Tensor:
        """Compile programs from text.

        Args:
            sources: The text of one program, or a sequence of texts.

        Returns:
            Opcodes of shape `opcode` for one text, or `program opcode` for a sequence.

        Raises:
            UsageError: If a program is malformed. The message names the token.
        """
        texts = [sources] if isinstance(sources, str) else sources
        try:
            programs = stack_programs([syntax.parse_program(text) for text in texts])
        except UsageError as error:
            raise UsageError(f"Invalid Karel program: {error}") from None
        return torch.from_numpy(programs[0] if isinstance(sources, str) else programs)

    def text(self, program: Tensor) -> str:
        """Return the text of `program`, which has shape `opcode`, or an empty string if it is malformed.

        Raises:
            UsageError: If `program` does not have exactly one axis.
        """
        from tasksuite.environments.karel.interpreter import create_control_table, link_program

        if program.ndim != 1:
            raise UsageError(f"program must be one program, with shape [opcode]; got shape {list(program.shape)}.")
        opcodes = _to_numpy(program.to(torch.uint8))
        is_well_formed = link_program(opcodes, create_control_table(len(opcodes)))
        return syntax.format_program(opcodes.tobytes()) if is_well_formed else ""

    def run(self, programs: Tensor, x: Tensor) -> Tensor:
        """Run every program on every grid.

        Args:
            programs: Opcodes of shape `... program opcode`.
            x: int8 grids of shape `... item 2 side side`, with the same leading axes.

        Returns:
            Grids of shape `... program item 2 side side`, on the device of `x`. A failed run has no hero.

        Raises:
            UsageError: If the shapes or the dtype of `x` are wrong.
        """
        from tasksuite.environments.karel.interpreter import run_programs

        _validate_grids(x)
        if programs.ndim < 2 or x.ndim < 4 or programs.shape[:-2] != x.shape[:-4]:
            raise UsageError(
                "programs must have shape [..., program, opcode] and x [..., item, 2, side, side], with the same "
                f"leading axes; got {list(programs.shape)} and {list(x.shape)}."
            )
        batch_shape = programs.shape[:-2]
        flat_programs = programs.reshape(batch_shape.numel(), *programs.shape[-2:])
        flat_grids = x.reshape(batch_shape.numel(), *x.shape[-4:])
        outputs = torch.empty(*flat_programs.shape[:2], *flat_grids.shape[1:], dtype=torch.int8)
        run_programs(_to_numpy(flat_programs.to(torch.uint8)), _to_numpy(flat_grids), outputs.numpy())
        return outputs.view(*batch_shape, *outputs.shape[1:]).to(x.device)

    def is_successful(self, outputs: Tensor) -> Tensor:
        """Return whether each output grid has a robot in plane 1, which a failed run leaves empty."""
        return outputs[..., 1, :, :].flatten(-2).any(-1).bool()

    def find_consistent_programs(self, programs: Tensor, x: Tensor, y: Tensor, max_count: int) -> Tensor:
        from tasksuite.environments.karel.interpreter import find_consistent_programs

        _validate_grids(x)
        _validate_grids(y)
        arrays = _to_numpy(programs), _to_numpy(x), _to_numpy(y.expand_as(x))
        return torch.from_numpy(find_consistent_programs(*arrays, max(1, max_count)))[:max_count]

    def enumerate_programs(self, length: int, max_count: int) -> Tensor:
        from tasksuite.environments.karel.enumeration import enumerate_programs

        return torch.from_numpy(enumerate_programs(max(0, length), max_count))
