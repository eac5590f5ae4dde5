"""`python -m native_build [FOLDER]` builds the library into the source tree, or into FOLDER."""

import sys
import sysconfig
from pathlib import Path

from native_build.library import build
from native_build.units import ROOT, BuildError

package = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "paddle_moe"
try:
    build(package / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}")
except BuildError as error:
    sys.exit(f"error: {error}")
