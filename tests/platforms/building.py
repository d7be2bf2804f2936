"""Build an export's C++ runner as its README says, with every warning an error."""

from tests.helpers import TOOLS
from tests.platforms.models import run, succeeded

NATIVE = f"-DCMAKE_PREFIX_PATH={TOOLS / 'cpp'};{TOOLS / 'ncnn'}"


def build_runner(export, folder, *options, flags=""):
    succeeded(run("cmake", "-S", export / "cpp", "-B", folder, f"-DCMAKE_CXX_FLAGS=-Werror {flags}", *options))
    succeeded(run("cmake", "--build", folder))
    return folder / "detect"
