"""Each example plugin passes `zoo check`."""

import pytest

import zoo
from support import ROOT, import_example

EXAMPLES = sorted(path.parent.name for path in ROOT.glob("examples/*/pyproject.toml"))


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_passes_its_checks(example):
    plugin = import_example(example)
    registry = zoo.Registry(plugins=[plugin], disable=[f"zoo-{example}"])
    results = list(zoo.testing.run_checks(zoo.testing.checks(registry=registry)))
    assert results[0].check.part == plugin.__name__
    assert len(results) > 1
    assert [(str(result.check), result.failure) for result in results if result.failure or result.skip_reason] == []
