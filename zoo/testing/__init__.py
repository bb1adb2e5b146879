"""Contract tests for parts. `zoo check` runs them, and a plugin's own test suite can run the same ones.

Example:
    ```python
    @pytest.mark.parametrize("check", zoo.testing.checks("my-plugin"), ids=str)
    def test_contract(check):
        check()
    ```
"""

from zoo.testing.assertions import ContractError
from zoo.testing.contracts import list_check_names
from zoo.testing.part_under_test import PartUnderTest
from zoo.testing.suite import Check, CheckResult, check_part, checks, run_checks

__all__ = [
    "Check",
    "CheckResult",
    "ContractError",
    "PartUnderTest",
    "check_part",
    "checks",
    "list_check_names",
    "run_checks",
]
