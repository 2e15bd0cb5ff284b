"""The spectral task: pretrain an encoder, fine-tune it, and test it on four band sets."""
