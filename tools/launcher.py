"""In an installed copy this file is vltune/__init__.py.

The scripts import `common` as they do in a checkout, so their folder goes on the path of this process alone.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
