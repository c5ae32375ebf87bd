"""Pictures and boxes: decoding, resizing, normalising and suppressing, each written once."""
