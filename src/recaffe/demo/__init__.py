"""What `recaffe demo` trains, and on what."""
