"""From a scan to a mask on that scan's grid."""
