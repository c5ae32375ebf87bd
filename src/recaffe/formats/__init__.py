"""Reading and writing Caffe's files. Old versions are upgraded at the door."""
