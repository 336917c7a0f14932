"""Lists the methods that users' subclasses add to the library's classes."""

from inspect import isroutine

from tasksuite.core.inheritance import is_built_in


def list_user_methods(cls: type) -> list[str]:
    """Return the names of the methods and properties that `cls` takes from users' classes, mixins included."""
    library_roots = ("builtins", "abc", "typing", "torch")
    user_classes = [
        base for base in cls.__mro__ if not is_built_in(base) and base.__module__.partition(".")[0] not in library_roots
    ]
    return [
        name
        for base in user_classes
        for name, member in vars(base).items()
        if (isroutine(member) or isinstance(member, property)) and not name.startswith("__annotate")
    ]
