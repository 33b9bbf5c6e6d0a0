"""Names that follow from content, for generated kernels and cache entries."""

import hashlib


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
