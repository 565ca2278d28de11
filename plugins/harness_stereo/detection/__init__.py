"""3D detection: the task, KITTI's file format and scorer (which needs no torch), and metrics."""
