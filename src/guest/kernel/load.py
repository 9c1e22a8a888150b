"""Loads a kernel's modules, which come in a variable so that nothing is written to the guest's disk."""

import json
import os
import sys
import types

for name, source in json.loads(os.environ.pop("TORPOR_MODULES")):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name])["SOURCE"] = source
    exec(compile(source, f"<{name}>", "exec"), vars(sys.modules[name]))
sys.modules["torpor_context"].main(os.environ.pop("TORPOR_LANGUAGE"))
