"""Caches SGLang's bytecode by content, away from its tree.

A user's checkout is never written to, and one commit reuses what the last had in common with it.
"""

import contextlib
import hashlib
import marshal
import os
import sys
import zlib
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from ..monitors import tracer
from .rewriting import Rewriter

rewriter: Rewriter


def _moved(code: CodeType, filename: str) -> CodeType:
    constants = tuple(
        _moved(item, filename) if isinstance(item, CodeType) else item for item in code.co_consts
    )
    return code.replace(co_filename=filename, co_consts=constants)


def _compiled(filename: str, cache: Path) -> CodeType:
    source, changes = Path(filename).read_bytes(), rewriter.key(filename) + tracer.probes_in(filename)
    digest = hashlib.sha256(source + changes.encode()).hexdigest()
    entry = cache / f"{digest[:32]}.{sys.implementation.cache_tag}"
    # zlib's checksum turns a damaged entry into a miss.
    with contextlib.suppress(OSError, zlib.error):
        code: CodeType = marshal.loads(zlib.decompress(entry.read_bytes()))
        return code if code.co_filename == filename else _moved(code, filename)
    tree = tracer.instrumented(rewriter.tree(source, filename), filename) if changes else source
    code = compile(tree, filename, "exec", dont_inherit=True, optimize=0)
    with contextlib.suppress(OSError):
        partial = entry.with_suffix(f".{os.getpid()}")
        partial.write_bytes(zlib.compress(marshal.dumps(code), 1))
        partial.replace(entry)
    return code


def install(root: Path, device: str, cache: Path) -> None:
    global rewriter
    rewriter = Rewriter(root, device)
    stock, inside = SourceFileLoader.get_code, f"{root}/sglang/"

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        return _compiled(loader.path, cache) if loader.path.startswith(inside) else stock(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
