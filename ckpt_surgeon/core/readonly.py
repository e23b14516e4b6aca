"""A dictionary that refuses changes, where a change would otherwise be lost without a word."""

from typing import Any, NoReturn, TypeVar

from ckpt_surgeon.errors import SurgeonError

Value = TypeVar("Value")


class ReadOnlyDict(dict[str, Value]):
    """Unlike a MappingProxyType, it can be pickled, and its error says what to do."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise SurgeonError(
            "A checkpoint's modules and tensors cannot be changed in place. "
            "put_tensors(), drop() and Checkpoint.edit() return a changed copy."
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)
