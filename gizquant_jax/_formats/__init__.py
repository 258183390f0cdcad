"""How weights become codes and back: a file for each family. `formats` is the public face."""
