"""A griffe extension for the API reference. It lists what `zoo check` tests under the base class of each kind."""

import griffe

import zoo
from zoo.registry.kinds import CORE_KINDS
from zoo.registry.registry import import_target


class ContractChecks(griffe.Extension):
    def on_class_instance(self, *, cls, **_):
        for kind in CORE_KINDS:
            base_class = import_target(kind.base)
            if cls.path == f"{base_class.__module__}.{base_class.__qualname__}":
                check_names = zoo.testing.list_check_names(kind.name, base_class)
                cls.docstring.value += (
                    f"\n\nContract:\n    Start a part with `zoo new-plugin NAME --kind {kind.name}`. "
                    f"`zoo check` runs these checks on it: {'; '.join(check_names)}."
                )
