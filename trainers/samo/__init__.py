"""SAMO: a source detector, adapted to unlabelled images with expert units and a gate."""
