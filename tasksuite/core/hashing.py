"""Short content hashes for cache keys and file names."""

from hashlib import sha256


def hash_content(content: str | bytes, length: int = 16) -> str:
    """Return the first `length` hexadecimal digits of the SHA-256 of `content`. Text is encoded as UTF-8."""
    content_bytes = content.encode() if isinstance(content, str) else content
    return sha256(content_bytes).hexdigest()[:length]
