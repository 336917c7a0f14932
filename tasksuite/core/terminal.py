"""Terminal output in which users' text cannot act as a control sequence."""

import logging
import sys

# C0 and C1 controls, line and paragraph separators, and the bidirectional embeddings, overrides and isolates.
_CONTROL_CODE_POINTS = [*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A)]
_SINGLE_LINE_ESCAPES = {code_point: ascii(chr(code_point)).strip("'") for code_point in _CONTROL_CODE_POINTS}
_MULTILINE_ESCAPES = _SINGLE_LINE_ESCAPES | {ord("\n"): "\n"}


def escape_controls(text: str, *, keep_newlines: bool = True) -> str:
    r"""Replace each control character with its Python escape sequence, such as `\x1b`.

    Args:
        text: Any text.
        keep_newlines: Whether line feeds are retained. Pass False for a table cell.

    Returns:
        Text that a terminal displays literally. Escaping it again changes nothing.
    """
    return text.translate(_MULTILINE_ESCAPES if keep_newlines else _SINGLE_LINE_ESCAPES)


def print_result(result: object) -> None:
    """Print `result` to standard output, with control characters escaped."""
    print(escape_controls(str(result)))


def print_message(message: object) -> None:
    """Print `message` to standard error, with control characters escaped."""
    print(escape_controls(str(message)), file=sys.stderr, flush=True)


class _StandardErrorHandler(logging.Handler):
    """Prints records to the current `sys.stderr`, unless the application has a handler on the root logger."""

    def emit(self, record: logging.LogRecord) -> None:
        if not any(type(handler).__module__.startswith("logging") for handler in logging.root.handlers):
            print_message(self.format(record))


def configure_logging() -> None:
    """Show the library's progress messages and warnings. `logging.getLogger("tasksuite")` controls them."""
    logger = logging.getLogger("tasksuite")
    logger.addHandler(_StandardErrorHandler())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
