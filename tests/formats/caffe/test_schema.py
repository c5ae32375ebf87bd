import csv
import pickle

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, text_format

from caffe.proto import caffe_pb2
from recaffe.formats.caffe import extensions, wire
from recaffe.formats.caffe.extensions import unsupported_fields
from recaffe.formats.caffe.prototxt import parse_net, parse_solver
from recaffe.formats.caffe.schema import bvlc, generate, pb


def described(module):
    file = descriptor_pb2.FileDescriptorProto()
    module.DESCRIPTOR.CopyToProto(file)
    return file


def facts(file):
    """{(message, field): what matters about it}, for every field and enum value of a schema."""
    found = {}

    def add(prefix, messages, enums):
        for enum in enums:
            found.update({(prefix + enum.name, v.name): (v.number,) for v in enum.value})
        for message in messages:
            add(f"{prefix}{message.name}.", message.nested_type, message.enum_type)
            for f in message.field:
                default = f.default_value
                default = np.float32(default) if default and f.type == f.TYPE_FLOAT else default
                kind = (f.label, f.type, f.type_name, f.options.packed)
                found[prefix + message.name, f.name] = (f.number, *kind, default)

    add("", file.message_type, file.enum_type)
    return found


def test_the_compiled_schema_is_current():
    assert generate.TARGET.read_text() == generate.module_source(), (
        "run: python -m recaffe.formats.caffe.schema.generate"
    )


def test_caffe_pb2_is_real_caffes_plus_what_others_added(oracle):
    def real():
        names = [name for name in vars(caffe_pb2) if name[0].isupper()]
        return caffe_pb2.DESCRIPTOR.serialized_pb, names

    serialised, names = oracle.call(real)
    theirs = facts(descriptor_pb2.FileDescriptorProto.FromString(serialised))
    ours, public = facts(described(bvlc)), facts(described(caffe_pb2))
    assert {key: ours.get(key) for key in theirs} == theirs
    assert {key: public.get(key) for key in ours} == ours
    assert {field for _, field in ours.keys() - theirs.keys()} == {
        *("clip_param", "min", "max", "swish_param", "beta"),
        *("round_mode", "CEIL", "FLOOR", "weights"),
    }
    assert set(names) <= set(vars(caffe_pb2))


def test_the_superset_changes_only_poolings_sizes():
    public, superset = facts(described(caffe_pb2)), facts(described(pb))
    changed = {key for key in public if superset[key] != public[key]}
    assert changed == {("PoolingParameter", name) for name in ("kernel_size", "stride", "pad")}
    assert all(superset[key][0] == public[key][0] for key in changed)


def test_caffe_pb2_lacks_only_the_fields_whose_numbers_forks_contest():
    lacking = facts(described(pb)).keys() - facts(described(caffe_pb2)).keys()
    names = ("raw_data", "raw_diff", "raw_data_type", "raw_diff_type")
    assert lacking == {("BlobProto", name) for name in names}


def test_nothing_added_to_caffe_pb2_has_a_number_that_a_fork_uses(shared):
    theirs, public = facts(described(bvlc)), facts(described(caffe_pb2))
    holders = {holder for holder, _ in theirs}
    added = {public[key][0] for key in public.keys() - theirs.keys() if key[0] in holders}
    with open(shared / "format" / "fork_fields.tsv") as file:
        used = {int(row["number"]) for row in csv.DictReader(file, delimiter="\t")}
    assert added
    assert not added & used


@pytest.mark.parametrize("number", [150, 200, 202, 206])
def test_a_forks_binary_settings_stay_unread_and_survive(number):
    block = caffe_pb2.PermuteParameter(order=[0, 2]).SerializeToString()
    stored = b"".join(wire.sized(100, [b"\n\x01a", *wire.sized(number, [block])]))
    net = caffe_pb2.NetParameter.FromString(stored)
    assert [field.name for field, _ in net.layer[0].ListFields()] == ["name"]
    assert net.SerializeToString() == stored


def test_the_scripts_of_ssd_find_their_messages():
    text = 'item { name: "cat" label: 8 }'
    assert text_format.Parse(text, caffe_pb2.LabelMap()).item[0].label == 8
    text = "layer { norm_param { channel_shared: false } pooling_param { ceil_mode: false } }"
    (layer,) = text_format.Parse(text, caffe_pb2.NetParameter()).layer
    layer.pooling_param.kernel_size = 3
    engine = pb.LayerParameter.FromString(layer.SerializeToString())
    assert (engine.pooling_param.kernel_size, engine.pooling_param.ceil_mode) == ([3], False)
    assert caffe_pb2.EmitConstraint.CENTER == caffe_pb2.AnnotatedDatum.BBOX == 0


def test_every_field_of_the_forks_is_known_by_name(shared):
    known = facts(described(pb))
    with open(shared / "format" / "fork_fields.tsv") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    missing = set()
    for row in rows:
        is_v1 = row["fork"] == "c3d-v1.0" and row["message"].startswith("LayerParameter")
        if ("V1" * is_v1 + row["message"], row["field"]) not in known:
            missing.add(row["message"].split(".")[0])
    # None of these is part of a net's or a solver's definition.
    assert missing <= {
        *("AggregationParameter", "C2TensorProto", "C2TensorProtos", "Datum", "DatumTypeInfo"),
        *("MultiPhaseSolverParameter", "SolverBatchSizePair", "SolverState", "TuningSet"),
    }


@pytest.mark.parametrize("module", [pb, caffe_pb2])
def test_messages_pickle_and_stay_out_of_the_default_pool(module):
    datum = module.Datum(label=3, data=b"\xff")
    assert pickle.loads(pickle.dumps(datum)) == datum
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe.Datum")


def test_each_added_field_is_of_exactly_one_kind():
    tables = (extensions.HINTS, extensions.IMPLEMENTED, extensions.UNSUPPORTED)
    listed = [(m, name) for table in tables for m, names in table.items() for name in names.split()]
    assert len(listed) == len(set(listed))
    assert {(m, name.split("=")[0]) for m, name in listed} <= facts(described(pb)).keys()
    listed = [(message, name.split("=")[0]) for message, name in listed]
    for message, public in bvlc.DESCRIPTOR.message_types_by_name.items():
        for field in pb.DESCRIPTOR.message_types_by_name[message].fields:
            is_a_layers_own = message.endswith("LayerParameter") and field.name.endswith("_param")
            if field.name not in public.fields_by_name and not is_a_layers_own:
                assert (message, field.name) in listed


@pytest.fixture
def refusing(monkeypatch):
    """A fixed table, since the real one shrinks as fields are implemented."""
    table = {
        "ConvolutionParameter": {"fuse_type", "relu", "coeff", "relu_param"},
        "FillerParameter": {"scale"},
        "LossParameter": {"normalization=PRE_FIXED"},
        "NetParameter": {"bn_stats_batch_size"},
        "SolverParameter": {"larc"},
    }
    monkeypatch.setattr(extensions, "_REFUSED", table)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("convolution_param { fuse_type: FUSED_CONV_RELU }", ["convolution_param.fuse_type"]),
        ("convolution_param { fuse_type: UNFUSED relu: false engine: MKLDNN }", []),
        ("convolution_param { coeff: 0 }", ["convolution_param.coeff"]),
        ("convolution_param { relu_param {} }", ["convolution_param.relu_param"]),
        ("dummy_data_param { data_filler { scale: 2 } }", ["dummy_data_param.data_filler.scale"]),
        ("loss_param { normalization: PRE_FIXED }", ["loss_param.normalization: PRE_FIXED"]),
        ("loss_param { normalization: FULL }", []),
    ],
)
def test_a_layers_refused_fields_are_named(refusing, settings, expected):
    assert unsupported_fields(parse_net(f"layer {{ {settings} }}").layer[0]) == expected


def test_a_solver_answers_for_its_nets_but_not_their_layers(refusing):
    net = "bn_stats_batch_size: 2 layer { convolution_param { relu: true } }"
    solver = parse_solver(f"larc: true net_param {{ {net} }}")
    assert unsupported_fields(solver) == ["net_param.bn_stats_batch_size", "larc"]


def test_the_real_tables_accept_hints_and_refuse_quantisation():
    net = parse_net(
        'layer { engine: "MKLDNN" pooling_param { ceil_mode: false kernel_size: [1, 2, 2] } }'
        "layer { top_data_type: CAFFE_INT8_QUANTIZED }"
    )
    assert [unsupported_fields(layer) for layer in net.layer] == [[], ["top_data_type"]]
