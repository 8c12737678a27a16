"""Print the oldest versions that pyproject.toml allows, of the dependencies and of SciPy."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
scipy = [x for x in project["optional-dependencies"]["versions-check"] if x.startswith("scipy")]
print(*(requirement.replace(">=", "==") for requirement in project["dependencies"] + scipy))
