"""What the tests share: real Caffe, the comparison of numbers, and running commands."""
