"""Word lattices in HTK's SLF and in Kaldi's archives."""
