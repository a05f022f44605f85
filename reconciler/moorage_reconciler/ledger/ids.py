"""New UUIDs. `uuid.uuid4` takes over twice as long, which shows in the rate of launches."""

from os import urandom


def new_uuid() -> str:
    return uuid_from(urandom(15))


def uuid_from(noise: bytes) -> str:
    """Of version 4, from 15 random bytes."""
    digits = noise.hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[12:15]}-a{digits[15:18]}-{digits[18:]}"
