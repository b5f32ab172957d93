## godot --headless --script res://tests/maker.gd -- ALBEDO.png
##
## ALBEDO.png is that of `rushlight texture -p "red brick wall" -s 1 --steps 4 --size 512`.
extends SceneTree

var failures := 0


func check(holds: bool, claim: String) -> void:
	if not holds:
		printerr("failed: ", claim)
		failures += 1


func _initialize() -> void:
	Engine.max_fps = 60
	var maker := RushlightMaterialMaker.new()
	root.add_child(maker)
	await process_frame
	await check_materials(maker)
	await check_refusals(maker)
	# Freeing the node in the middle of a job must not hang.
	maker.model = ""
	maker.filter = ""
	maker.generate()
	await create_timer(0.3).timeout
	maker.free()
	print("%d failures" % failures)
	quit(mini(failures, 1))


func check_materials(maker: RushlightMaterialMaker) -> void:
	var ball := MeshInstance3D.new()
	root.add_child(ball)
	maker.target = ball
	maker.prompt = "lava"
	maker.steps = 1000
	maker.generate()
	await create_timer(0.3).timeout
	maker.prompt = "red brick wall"
	maker.seed = 1
	maker.steps = 4
	maker.size = 512
	var expected := Image.load_from_file(OS.get_cmdline_user_args()[0])
	for compress in [false, true]:
		maker.compress = compress
		maker.generate()
		var frames := 0
		var longest := 0.0
		var progress := 0.0
		while maker.is_busy():
			check(maker.get_progress() >= progress, "the progress never falls")
			progress = maker.get_progress()
			await process_frame
			frames += 1
			longest = maxf(longest, Performance.get_monitor(Performance.TIME_PROCESS))
		print("%d frames, of which the longest took %.1f ms" % [frames, 1000 * longest])

		var material: StandardMaterial3D = ball.material_override
		check(progress == 1.0, "the progress ends at 1")
		check(maker.last_seed == 1, "the seed is reported")
		check(material.normal_enabled and material.normal_texture != null, "it has normals")
		check(material.roughness_texture == material.ao_texture, "the packed map is shared")
		var albedo := material.albedo_texture.get_image()
		check(albedo.get_mipmap_count() == 9, "it has every mipmap")
		check(albedo.is_compressed() == compress, "it is compressed on request")
		albedo.decompress()
		albedo.clear_mipmaps()
		albedo.convert(Image.FORMAT_RGB8)
		var error: float = albedo.compute_image_metrics(expected, false)["root_mean_squared"]
		check(error <= (3.0 if compress else 0.0), "the albedo is the command's, not %f off" % error)


func check_refusals(maker: RushlightMaterialMaker) -> void:
	var words := FileAccess.open("user://words.txt", FileAccess.WRITE)
	words.store_line("brick")
	words.close()
	maker.filter = "user://words.txt"
	maker.generate()
	check("brick" in await maker.blocked, "a listed word is blocked")
	maker.model = "res://absent.gguf"
	maker.generate()
	check("absent.gguf" in await maker.failed, "a missing model is named")
