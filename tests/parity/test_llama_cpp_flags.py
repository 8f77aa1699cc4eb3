"""The flags and routes that the manual and the command's advice ascribe to llama.cpp are in its source."""

import re
import tarfile

from einloom._cli import advice
from tests.support.llama_cpp_source import archive
from tests.support.manual import FROM_LLAMA_CPP, cells, code_spans, flags_in, text_of

OF_OTHER_PROGRAMS = {"--num-predict", "--num-ctx", "--max-new-tokens", "--format", "--think"}
OF_CONVERTERS = {"--outfile", "--outtype", "-q"}


def test_llama_cpp_has_the_flags_and_routes_that_we_name():
    with tarfile.open(archive()) as package:
        wanted = "llama.cpp/common/arg.cpp", "llama.cpp/tools/server/server.cpp"
        source = "".join(package.extractfile(each).read().decode() for each in package if each.name.endswith(wanted))
    theirs = set(re.findall(r'"([-/][\w/-]+)"', source))

    spans = code_spans(cells(text_of(FROM_LLAMA_CPP), 0))
    named = flags_in("\n".join(spans)) | {span for span in spans if span.startswith("/")}
    assert {"-ngl", "/completion"} <= named <= theirs
    advised = {*advice.OUR_FLAGS, *advice.WITHOUT_A_FLAG, *advice.MODEL_FLAGS}
    assert advised - theirs == OF_OTHER_PROGRAMS | OF_CONVERTERS
