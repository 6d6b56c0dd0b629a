"""The back end for environments: Gymnasium's, and any class that steps like one."""
