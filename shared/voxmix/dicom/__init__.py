"""DICOM series, RTSTRUCT and SEG, and organ names. No message from here holds a path, a name, a UID or a date."""
