"""Repositories on the Hub."""

from ckpt_surgeon.errors import SurgeonError


class HubSource:
    def __init__(self, label: str) -> None:
        raise SurgeonError(f"{label}: Hub ids are not supported yet.")
