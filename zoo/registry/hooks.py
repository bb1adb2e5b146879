"""The hook that a plugin implements."""

import pluggy

lazy from zoo.registry.registry import Registry

PLUGIN_API = 1
"""The version of the plugin API. It rises only when a change would break plugins, which state theirs as `ZOO_API`."""

hookspec = pluggy.HookspecMarker("zoo")

hookimpl = pluggy.HookimplMarker("zoo")
"""The decorator for a plugin's `zoo_register(registry)` function."""


@hookspec(historic=True)
def zoo_register(registry: Registry) -> None:
    """Add parts, kinds and variants to `registry`."""
