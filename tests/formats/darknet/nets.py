"""Small nets, whose answers from Darknet itself are in answers.npz.

Each line is a section: its kind, then its settings. The file has, for each net, the random input
and .weights file that Darknet was given, and what its CPU code gave at batch 1: the last layer's
output, or for a detector the boxes of `get_network_boxes` at a threshold of 0.05, as
fractions of the input.

ORIGINAL's answers are from pjreddie/darknet f6afaabc, and LATER's from AlexeyAB/darknet 59596d78,
which alone has most of those sections, but cannot add maps of different sizes.
"""

WIDTH, HEIGHT, THRESHOLD = 12, 8, 0.05


def conv(filters, settings=""):
    return f"convolutional filters={filters} {settings} size=1 activation=linear\n"


STEM = conv(4, "batch_normalize=1 size=3 pad=1 activation=leaky")
ANCHORS = "mask=2,0 anchors=3,4,5,9,12,8 num=3 classes=2"
KINDS = ("revleaky", "relie", "ramp", "relu", "hardtan", "logistic")
KINDS += ("loggy", "tanh", "mish", "swish", "elu", "selu")
SMALL = STEM + "maxpool size=4 stride=4\n"

ORIGINAL = {
    "resnet": f"""{STEM}{conv(6, "size=3 pad=1 stride=2")}shortcut from=-2 activation=leaky
        {conv(3, "size=3 pad=1 stride=2")}shortcut from=0 activation=relu""",
    "shortcut from a smaller map": f"{SMALL}route layers=0\nshortcut from=1 alpha=.5 beta=2",
    "shortcut of nearly one size": f"""{STEM}{conv(5, "size=3")}shortcut from=0 beta=.3
        {conv(3, "size=2 padding=1")}shortcut from=2""",
    "shortcut with alpha": f"{STEM}{conv(6)}shortcut from=0 alpha=3\nshortcut from=1 alpha=.5",
    "vgg": f"""crop crop_height=5 crop_width=9 flip=1
        {STEM}maxpool size=2 stride=2
        connected output=6 activation=ramp
        dropout probability=.5
        connected output=4 batch_normalize=1
        softmax temperature=3
        cost""",
    "weights with no version": f"{SMALL}connected output=5 activation=linear",
    "region with logistic classes": f"{SMALL}{conv(14)}region anchors=1,2,3,1 num=2 classes=2",
    "reorg": f"{STEM}reorg stride=2\n{conv(8)}reorg stride=2 reverse=1",
}
LATER = {
    "convolutions": f"""{STEM}convolutional filters=4 size=3 groups=2 dilation=2 pad=1
        {conv(4, "size=3 stride_x=2 stride_y=1 padding=2")}{conv(4, "size=2 flipped=1")}""",
    "shared weights": f"""{STEM}{conv(4, "size=3 pad=1 batch_normalize=1")}
        {conv(4, "size=3 pad=1 dilation=2 batch_normalize=1 share_index=-1")}{conv(2)}""",
    "antialiasing": f"""{conv(4, "stride=2 antialiasing=1 activation=leaky")}
        maxpool size=2 stride=2 antialiasing=2
        {conv(2)}""",
    "activations": STEM
    + "".join(f"route layers=0\n{conv(1, f'activation={kind}')}" for kind in KINDS)
    + f"route layers={','.join(map(str, range(2, 25, 2)))}",
    "max pooling": f"""{STEM}maxpool size=3 stride=1 padding=1
        maxpool size=2 stride=1
        maxpool size=3 stride_x=3 stride_y=1 padding=3
        maxpool size=3 stride=2
        maxpool maxpool_depth=1 out_channels=2""",
    "average pooling": f"""{STEM}local_avgpool size=2 stride=1
        local_avgpool size=3 stride=1 padding=3
        local_avgpool size=2 stride=2
        local_avgpool size=3 stride=2""",
    "local": f"""{STEM}maxpool stride=2
        local filters=3 size=3 stride=2 pad=1 activation=leaky
        local filters=2 size=2""",
    "batchnorm": f"{SMALL}batchnorm\nactivation activation=leaky\nempty\n{conv(2)}",
    "crop": f"crop crop_height=8 crop_width=7 noadjust=1\n{STEM}crop crop_height=3 crop_width=2",
    "connected": f"""{STEM}avgpool
        connected output=2 batch_normalize=1 activation=relu
        connected output=4
        scale_channels from=0
        {conv(1, "activation=logistic")}scale_channels from=0 scale_wh=1""",
    "routes": f"""{SMALL}upsample stride=4 scale=.5
        route layers=0,-1 groups=2 group_id=1
        sam from=0 activation=leaky
        reorg3d stride=2""",
    "shortcuts": f"""{STEM}{conv(3)}{conv(5)}shortcut from=0,1 activation=mish
        shortcut from=0,2 weights_type=per_channel weights_normalization=relu
        shortcut from=1 weights_type=per_feature weights_normalization=softmax""",
    "softmax over a map": f"{SMALL}softmax",
    "softmax in groups": f"{SMALL}softmax groups=3",
    "yolo v1": f"""{SMALL}connected output=48 activation=logistic
        detection side=2 num=2 classes=2 coords=4 sqrt=1 softmax=1""",
    "yolo v2": f"{SMALL}{conv(14)}region anchors=1,2,3,1 num=2 classes=2 softmax=1",
    "yolo v4": f"""{SMALL}{conv(14)}yolo {ANCHORS} scale_x_y=1.2
        route layers=1
        {conv(14, "activation=logistic")}yolo {ANCHORS} scale_x_y=2 new_coords=1""",
    "gaussian yolo": f"{SMALL}{conv(22)}Gaussian_yolo {ANCHORS} scale_x_y=1.1",
}
NETS = {
    name: "\n".join(filter(str.strip, text.splitlines()))
    for name, text in (ORIGINAL | LATER).items()
}
