"""Stereo matching and 3D detection: the tasks, their datasets, models and metrics."""

from harness import Component, components, hookimpl


@hookimpl
def harness_tasks() -> list[Component]:
    return components(
        __name__,
        ("disparity", "The left view's disparity, in pixels", "disparity.task:disparity"),
        ("detection3d", "3D boxes from two views", "detection.task:detection3d"),
    )


@hookimpl
def harness_datasets() -> list[Component]:
    return components(
        __name__,
        ("street-scenes", "Synthetic road scenes; no download", "data.synthetic_street:street"),
        ("kitti2015", "KITTI stereo 2015", "data.kitti:kitti2015"),
        ("kitti2012", "KITTI stereo 2012", "data.kitti:kitti2012"),
        ("kitti-object", "KITTI's 3D objects, in both views", "data.kitti_object:kitti_object"),
        ("middlebury", "Middlebury 2014, at one resolution", "data.middlebury:middlebury", "2"),
        ("eth3d", "ETH3D's two-view set", "data.middlebury:eth3d"),
        ("scene-flow", "FlyingThings3D, Monkaa and Driving", "data.scene_flow:scene_flow", "2"),
        ("stereo-folder", "Your own stereo pairs", "data.stereo_folder:stereo_folder", "2"),
    )


@hookimpl
def harness_models() -> list[Component]:
    return components(
        __name__,
        ("small-stereo", "A small correlation network for CPUs", "disparity.models:small_stereo"),
        ("anynet", "AnyNet, stages 1 to 3", "disparity.models:anynet"),
        ("aanet", "AANet", "disparity.models:aanet"),
        ("aanet-plus", "AANet+", "disparity.models:aanet_plus"),
        ("psmnet", "PSMNet, with stacked hourglasses", "disparity.models:psmnet"),
        ("raft", "torchvision's RAFT, as a stereo model", "disparity.models:raft"),
        ("stereo-rcnn", "Stereo R-CNN, or a light CPU variant", "rcnn.component:stereo_rcnn"),
    )


@hookimpl
def harness_threat_models() -> list[Component]:
    return components(
        __name__,
        ("weather", "Depth-dependent weather; eps is a severity", "corruptions.weather:weather"),
        ("rig", "Faults of a stereo rig; eps is a severity", "corruptions.rig:rig"),
    )


@hookimpl
def harness_attacks() -> list[Component]:
    return components(
        __name__,
        ("weather", "Fog and rain from a stereo pair's depth", "corruptions.weather:depth_weather"),
        ("rig-faults", "A misaligned, misexposed or blurred camera", "corruptions.rig:rig_faults"),
    )


@hookimpl
def harness_metrics() -> list[Component]:
    return components(
        __name__,
        ("epe", "Mean absolute disparity error", "disparity.metrics:epe"),
        ("d1", "Fraction of pixels with error > 3 px and > 5%", "disparity.metrics:d1"),
        ("bad-1", "Fraction of pixels with error > 1 px", "disparity.metrics:bad_1"),
        ("bad-2", "Fraction of pixels with error > 2 px", "disparity.metrics:bad_2"),
        ("bad-3", "Fraction of pixels with error > 3 px", "disparity.metrics:bad_3"),
        ("depth-error", "Mean depth error in meters, by range", "disparity.metrics:depth_error"),
        ("disparity-bias", "Mean signed disparity error", "disparity.metrics:disparity_bias"),
        ("ap-2d", "KITTI's AP in the left image", "detection.metrics:ap_2d"),
        ("aos", "KITTI's average orientation similarity", "detection.metrics:aos"),
        ("ap-bv", "KITTI's AP in the bird's-eye view", "detection.metrics:ap_bv"),
        ("ap-3d", "KITTI's AP of 3D boxes", "detection.metrics:ap_3d"),
        ("missed-cars", "False negatives per frame", "detection.metrics:missed_cars"),
        ("phantom-cars", "False positives per frame", "detection.metrics:phantom_cars"),
        ("car-depth-error", "Depth error of detected cars", "detection.metrics:car_depth_error"),
        ("kitti-results", "Writes KITTI's result files", "detection.metrics:kitti_results"),
    )
