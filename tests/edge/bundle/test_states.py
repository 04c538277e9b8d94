"""The kinds of state, written to a bundle and read back."""

from litert_lm_builder.runtime.proto.executor_metadata_pb2 import ExecutorMetadata, StateBuffer

from edge.bundle.container import Bundle, Kind, write_bundle
from edge.bundle.metadata import Extras, Metadata, metadata_parts, read_metadata
from edge.bundle.states import StateSpec

TYPES = {
    StateSpec("global_k", 2, holds_keys=True): StateBuffer.TYPE_GLOBAL_KEY_CACHE,
    StateSpec("global_v", 3, holds_keys=False): StateBuffer.TYPE_GLOBAL_VALUE_CACHE,
    StateSpec("ring_k", 2, holds_keys=True, reach="local", length=16): StateBuffer.TYPE_LOCAL_KEY_CACHE,
    StateSpec("ring_v", 0, holds_keys=False, reach="local", length=16): StateBuffer.TYPE_LOCAL_VALUE_CACHE,
    StateSpec(
        "ring_of_unknown_axis", None, holds_keys=True, reach="local", length=16
    ): StateBuffer.TYPE_LOCAL_KEY_CACHE,
    StateSpec("convolution", None, holds_keys=False, reach="recurrent"): StateBuffer.TYPE_LINEAR_ATTENTION,
}


def test_each_kind_of_state_is_written_as_its_own_type_and_read_back(tmp_path):
    metadata = Metadata(context=64, states=list(TYPES), start_token=1, stop_tokens=[2], template=None, extras=Extras())
    write_bundle(tmp_path / "states.litertlm", metadata_parts(metadata, b"{}"))
    bundle = Bundle(tmp_path / "states.litertlm")

    stored = ExecutorMetadata.FromString(bytes(bundle.view(bundle.require(Kind.EXECUTOR_METADATA))))
    assert [buffer.type for buffer in stored.llm_executor_metadata.state_buffers] == list(TYPES.values())
    assert read_metadata(bundle).states == list(TYPES)
