"""The public functions and config classes, for tests that cover all of them."""

import dataclasses
import inspect

from voxmill import audio, ct, force, store, study

MODULES = {"ct": ct, "audio": audio, "force": force, "study": study, "store": store}
_MEMBERS = {
    f"{module_name}.{name}": member
    for module_name, module in MODULES.items()
    for name, member in vars(module).items()
    if not name.startswith("_")
}
FUNCTIONS = {name: member for name, member in _MEMBERS.items() if inspect.isfunction(member)}
CONFIG_CLASSES = {
    name: member
    for name, member in _MEMBERS.items()
    if dataclasses.is_dataclass(member) and name not in ("audio.AudioModel", "study.Study")
}
