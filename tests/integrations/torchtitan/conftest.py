"""The two releases are configured in different ways, so each has tests of its own."""

from importlib.metadata import version

_IS_OLDER = version("torchtitan").startswith("0.3.")
collect_ignore = ["test_recipes.py"] if _IS_OLDER else ["test_adapters.py", "test_trainer.py"]
