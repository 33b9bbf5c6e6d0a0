"""What can be told of the macOS wheel on another system: `python tests/inspect_macos.py WHEEL`.

An ARM Mac kills a process that loads a library with a wrong signature, so its hashes are checked.
"""

import hashlib
import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

SUPERBLOB, CODE_DIRECTORY, AD_HOC, SHA256 = 0xFADE0CC0, 0xFADE0C02, 2, 2


def objdump(path, *options):
    command = ["llvm-objdump", "--macho", *options, path]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def signed_pages(content, start):
    magic, _, count = struct.unpack_from(">3I", content, start)
    assert magic == SUPERBLOB
    entries = dict(struct.iter_unpack(">2I", content[start + 12 :][: 8 * count]))
    directory = content[start + entries[0] :]
    fields = struct.unpack_from(">9I4B", directory)
    magic, _, _, flags, hashes, _, _, pages, limit, size, kind, _, page_bits = fields
    assert (magic, flags & AD_HOC, kind, limit) == (CODE_DIRECTORY, AD_HOC, SHA256, start)
    page = 1 << page_bits
    found = [hashlib.sha256(content[i : min(i + page, limit)]) for i in range(0, limit, page)]
    assert b"".join(each.digest() for each in found) == directory[hashes:][: pages * size]
    return pages


def inspect(library):
    headers = objdump(library, "--private-headers")
    assert re.search(r"ARM64 .* DYLIB", headers) and re.search(r"minos 11\.0", headers)
    needed = re.findall(r"LC_LOAD_DYLIB\n.*\n +name (\S+)", headers)
    assert needed == ["/usr/lib/libSystem.B.dylib"], needed
    binds = objdump(library, "--bind", "--lazy-bind")
    imports = re.findall(r"(?m)^__DATA\S* .* (\S+) +(\S+)$", binds)
    assert {source for source, _ in imports} == {"libSystem"}, imports
    print("Imports from libSystem:", *sorted({name for _, name in imports}))
    exports = objdump(library, "--exports-trie").split()
    used = {"_run_plan", "_scratch_bytes", "_lent_cores", "_has_dot_instructions"}
    assert used < set(exports)
    start = int(re.search(r"LC_CODE_SIGNATURE\n.*\n +dataoff (\d+)", headers)[1])
    print(f"The ad hoc signature matches all {signed_pages(library.read_bytes(), start)} pages.")


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1]) as wheel, tempfile.TemporaryDirectory() as folder:
        (name,) = (name for name in wheel.namelist() if name.endswith(".dylib"))
        inspect(Path(wheel.extract(name, folder)))
