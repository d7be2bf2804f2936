"""Set up an export's C++ or web runner as its README says. Every warning of the compiler is an error."""

from contextlib import suppress

from tests.helpers import TOOLS
from tests.platforms.models import run, succeeded

NATIVE = f"-DCMAKE_PREFIX_PATH={TOOLS / 'cpp'};{TOOLS / 'ncnn'}"


def build_runner(export, folder, *options, flags=""):
    succeeded(run("cmake", "-S", export / "cpp", "-B", folder, f"-DCMAKE_CXX_FLAGS=-Werror {flags}", *options))
    succeeded(run("cmake", "--build", folder))
    return folder / "detect"


def installed_in(folder):
    """Return an export's `web/`, as it is after `npm install`."""
    with suppress(FileExistsError):
        (folder / "web/node_modules").symlink_to(TOOLS / "web/node_modules")
    return folder / "web"
