"""OpenVINO's IR: an .xml file with its .bin."""
