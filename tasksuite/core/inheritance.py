"""Separates the library's classes from users' subclasses of them."""


def is_built_in(cls: type) -> bool:
    """Return whether `cls` is defined by tasksuite, rather than by a user's file or a plug-in."""
    return cls.__module__.partition(".")[0] == "tasksuite"


def find_built_in_base(cls: type) -> type:
    """Return the first built-in class in the method resolution order of `cls`, or `cls` if there is none."""
    return next(filter(is_built_in, cls.__mro__), cls)


def list_user_classes(cls: type) -> tuple[type, ...]:
    """Return the classes that precede `find_built_in_base(cls)` in the method resolution order of `cls`."""
    return cls.__mro__[: cls.__mro__.index(find_built_in_base(cls))]
