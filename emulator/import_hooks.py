"""Two ways to step in when a script uses another library."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any


def before(owner: Any, name: str, check: Callable[..., None]) -> None:
    plain = getattr(owner, name)

    @wraps(plain)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return plain(*args, **kwargs)

    setattr(owner, name, checked)


def when_imported(name: str, change: Callable[[Any], object]) -> None:
    """Changes a module right after its first import. Importing it ourselves would take seconds."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, change))


class _Finder(MetaPathFinder):
    def __init__(self, name: str, change: Callable[[Any], object]) -> None:
        self._name, self._change, self._is_searching = name, change, False

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(fullname)
        finally:
            self._is_searching = False
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._change(module))
        return spec  # type: ignore[no-any-return]
