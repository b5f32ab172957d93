## godot --headless --script res://tests/dds.gd -- PNG_FOLDER DDS_FOLDER
##
## Godot reads a material's DDS files, and they hold what its PNGs do.
extends SceneTree


func _initialize() -> void:
	var folders := OS.get_cmdline_user_args()
	var worst := 0.0
	for map in ["albedo", "orm"]:
		var image := Image.new()
		var bytes := FileAccess.get_file_as_bytes("%s/%s.dds" % [folders[1], map])
		if image.load_dds_from_buffer(bytes) != OK or not image.has_mipmaps():
			quit(1)
			return
		image.decompress()
		image.clear_mipmaps()
		image.convert(Image.FORMAT_RGB8)
		var expected := Image.load_from_file("%s/%s.png" % [folders[0], map])
		worst = maxf(worst, image.compute_image_metrics(expected, false)["root_mean_squared"])
	print("RMS error: %.2f levels" % worst)
	quit(0 if worst < 3.0 else 1)
