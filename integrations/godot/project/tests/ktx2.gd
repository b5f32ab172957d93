## godot --headless --script res://tests/ktx2.gd -- PNG_FOLDER KTX2_FOLDER
##
## Godot reads a material's KTX2 files with Khronos's libktx, and they hold what its PNGs do.
extends SceneTree


func _initialize() -> void:
	var folders := OS.get_cmdline_user_args()
	var worst := 0.0
	for map in ["albedo", "orm"]:
		var image := Image.new()
		var bytes := FileAccess.get_file_as_bytes("%s/%s.ktx2" % [folders[1], map])
		if image.load_ktx_from_buffer(bytes) != OK or not image.has_mipmaps():
			quit(1)
			return
		image.decompress()
		image.clear_mipmaps()
		image.convert(Image.FORMAT_RGB8)
		var expected := Image.load_from_file("%s/%s.png" % [folders[0], map])
		worst = maxf(worst, image.compute_image_metrics(expected, false)["root_mean_squared"])
	print("RMS error: %.2f levels" % worst)
	quit(0 if worst < 3.0 else 1)
