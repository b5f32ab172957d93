// The C# binding. `Binding CASE` runs one case, as wrapper.cpp does for sd.hpp.
using System;
using System.Collections.Generic;
using System.IO;
using System.Linq;
using System.Threading;
using Rushlight;

static class Binding
{
    static void Check(bool holds, string claim)
    {
        if (!holds)
        {
            throw new Exception("failed: " + claim);
        }
    }

    static T Throws<T>(Action action, string mention = "") where T : Exception
    {
        try
        {
            action();
        }
        catch (T error) when (error.Message.Contains(mention))
        {
            return error;
        }
        throw new Exception($"failed: no {typeof(T).Name} about '{mention}'");
    }

    static ModelSettings Card(char lastDigit = 'A')
    {
        string guid = "{00000000-0000-0000-0000-00000000000" + lastDigit + "}";
        return new ModelSettings { Guid = guid, Width = 64, Height = 64 };
    }

    static Request Quick(Action<Request> change = null)
    {
        var request = new Request { Prompt = "red brick wall", Steps = 2, CfgScale = 1, Seed = 1 };
        change?.Invoke(request);
        return request;
    }

    // White in its top left quarter.
    static Picture CornerMask()
    {
        var pixels = Enumerable.Range(0, 64 * 64 * 3).Select(i => (byte)(i / 3 % 64 < 32 && i / 3 / 64 < 32 ? 255 : 0));
        return new Picture { Width = 64, Height = 64, Channels = 3, Pixels = pixels.ToArray() };
    }

    static void Save(string name, byte[] bytes)
    {
        File.WriteAllBytes(name + ".raw", bytes);
    }

    static Job Finish(Job job)
    {
        float fraction = 0;
        while (job.Poll() == JobState.Running)
        {
            Check(job.Status.Fraction >= fraction, "the fraction never falls");
            fraction = job.Status.Fraction;
            job.Tick(50);
            Thread.Sleep(2);
        }
        Check((job.Status.Fraction == 1) == (job.Poll() == JobState.Done), "it is 1 only on success");
        return job;
    }

    static Picture Generate(Model model, Request request)
    {
        return Finish(model.Start(request)).GetPicture();
    }

    static void Options(Model model)
    {
        Picture input = Generate(model, Quick());
        Action<string, Action<Request>> inpaint = (name, change) =>
        {
            Request request = Quick(change);
            request.Prompt = "lava";
            request.Image = input;
            Save(name, Generate(model, request).Pixels);
        };
        inpaint("masked", request =>
        {
            request.Mask = CornerMask();
            request.MaskBlur = 2;
            request.InvertMask = true;
        });
        inpaint("only_masked", request =>
        {
            request.Mask = CornerMask();
            request.OnlyMasked = true;
            request.MaskPadding = 4;
        });
        inpaint("outpainted", request => request.Outpaint = new OutpaintMargins { Left = 8, Right = 16, Bottom = 24 });
        Save("circular", Generate(model, Quick(request =>
        {
            request.Steps = 8;
            request.Fast = true;
            request.CircularX = true;
            request.SampleMethod = SampleMethod.Dpmpp2m;
            request.Scheduler = SigmaScheduler.Karras;
        })).Pixels);

        Job varied = Finish(model.Start(Quick(request =>
        {
            request.VariationStrength = 0.3f;
            request.VariationSeed = 7;
            request.BatchCount = 2;
        })));
        Check(varied.PictureCount == 2 && varied.Status.Seed == 1 && varied.Status.VariationSeed == 8, "the seeds");
        Check(!varied.GetPicture(0).Pixels.SequenceEqual(varied.GetPicture(1).Pixels), "variations differ");
        Save("second_variation", varied.GetPicture(1).Pixels);

        Job first = Finish(model.Start(Quick(request => request.Seed = -1)));
        byte[] pixels = first.GetPicture().Pixels;
        Check(model.Start(Quick(request => request.Seed = -1)).Status.Seed != first.Status.Seed, "a new seed");
        Picture again = Generate(model, Quick(request => request.Seed = first.Status.Seed));
        Check(again.Pixels.SequenceEqual(pixels), "the reported seed makes it again");
    }

    static void Adapters(Model model)
    {
        Job job = Finish(model.Start(Quick(request =>
        {
            request.Loras.Add(new LoraSettings { Path = "../../../lora-sd1/style.safetensors", Strength = 0.5f });
            request.ControlImage = CornerMask();
            request.ControlStrength = 0.7f;
            request.Previews = true;
        })));
        Save("adapted", job.GetPicture().Pixels);
        Check(job.TakePreview().Pixels.Length > 0 && job.TakePreview() == null, "a preview is given once");
    }

    static void Material(Model model)
    {
        Job job = Finish(model.Start(Quick(), new MaterialSettings { Pack = false }));
        MaterialMaps plain = job.GetMaterial();
        var red = job.GetRoughness().Pixels.Where((_, index) => index % 3 == 0);
        Check(red.SequenceEqual(plain.Plain.Roughness.ToArray()), "the roughness is a picture too");
        Check(plain.Albedo == null && plain.Files.Length == 0, "only the plain maps");

        var settings = new MaterialSettings
        {
            Preset = Preset.Unreal,
            Compress = true,
            Folder = "bricks",
            Name = "Wall",
            Format = MapFileFormat.Dds,
        };
        MaterialMaps maps = Finish(model.Start(Quick(), settings)).GetMaterial();
        Throws<ObjectDisposedException>(() => plain.Plain.Albedo.ToArray());
        Check(maps.Normal.Format == TexelFormat.Bc5 && maps.Normal.MipLevels == 7, "the normals' format");
        File.WriteAllLines("files.txt", maps.Files);
        Save("picture", maps.Plain.Picture.ToArray());
        Save("albedo", maps.Plain.Albedo.ToArray());
        Save("normal", maps.Plain.Normal.ToArray());
        Save("roughness", maps.Plain.Roughness.ToArray());
        Save("metallic", maps.Plain.Metallic.ToArray());
        Save("occlusion", maps.Plain.Occlusion.ToArray());
        Save("height", maps.Plain.HeightMap.ToArray());
        Save("albedo_texture", maps.Albedo.ToArray());
        Save("normal_texture", maps.Normal.ToArray());
        Save("packed_texture", maps.Packed.ToArray());
        Save("height_texture", maps.HeightMap.ToArray());
    }

    static void Video(Model model)
    {
        var settings = new VideoSettings { Frames = 9, Fps = 12 };
        Request fromPicture = Quick(request => request.Image = CornerMask());
        VideoFrames video = Finish(model.StartVideo(fromPicture, settings)).GetVideo();
        Check(video.Fps == 12 && video.Width == 64, "the video's format");
        Save("video", video.Frames.SelectMany(frame => frame.ToArray()).ToArray());

        settings.EndImage = CornerMask();
        Throws<RushlightException>(() => model.StartVideo(Quick(), settings), "to end on");
    }

    static void TicksAndCancels(Model model)
    {
        byte[] expected = Generate(model, Quick()).Pixels;
        Job job = model.Start(Quick(request => request.Ticked = true));
        Thread.Sleep(500);
        Check(job.Poll() == JobState.Running, "it waits for ticks");
        Check(!Finish(job).Cancel() && job.GetPicture().Pixels.SequenceEqual(expected), "a late cancel does nothing");

        job = model.Start(Quick(request => request.Steps = 1000));
        Check(job.Cancel() && job.Poll() == JobState.Cancelled && job.Error == null, "a cancel stops it");

        var cancellation = new CancellationTokenSource();
        ModelSettings paced = Card();
        paced.LoadingBudget = new FrameShare { SliceMs = 4, FrameMs = 5 };
        Throws<OperationCanceledException>(() => new Model(paced, _ => cancellation.Cancel(), cancellation.Token));
        float loaded = 0;
        new Model(paced, fraction => loaded = fraction).Dispose();
        Check(loaded == 1, "loading ends at 1");
    }

    // The model's filter blocks "lava" and every picture.
    static void Errors(Model model)
    {
        Throws<RushlightException>(() => new Model(Card('F')), "00000000000F");
        Throws<RushlightException>(() => new Model(new ModelSettings { Backend = Backend.D3D12 }), "d3d12");
        Throws<RushlightException>(() => model.Start(Quick(request => request.Steps = 5000)), "steps");
        Throws<ArgumentException>(() => model.Start(Quick(request => request.Mask = new Picture())), "no pixels");
        var blocked = Throws<RushlightException>(() => model.Start(Quick(request => request.Prompt = "lava")), "lava");
        Check(blocked.IsBlocked, "a listed word is blocked");
        Job job = Finish(model.Start(Quick()));
        Check(job.Poll() == JobState.Blocked && job.Error.IsBlocked, "the picture is blocked");
        Throws<InvalidOperationException>(() => job.GetPicture(), "NSFW");

        Throws<RushlightException>(() => model.SetMaxVram("cpu=lots"), "lots");
        model.SetMaxVram("cpu=4");
        Throws<RushlightException>(() => model.SetScheduling((GpuScheduling)9), "SchedulingMode");
        model.SetScheduling(GpuScheduling.GraphicsFirst);
    }

    static void Planning()
    {
        Func<string, FitPlan> plan = devices => ModelRepository.Fit(Card(), new FitQuery { Devices = devices });
        FitPlan roomy = plan("cpu=8");
        Check(roomy.Fits && roomy.PeakBytes["cpu"] > 0 && roomy.PeakBytes["cpu"] < roomy.BudgetBytes["cpu"], "it fits");
        Check(!plan("cpu=0.001").Fits, "it does not fit");
        Throws<RushlightException>(() => plan("cpu=lots"), "lots");

        List<ModelCard> cards = ModelRepository.List("models");
        Check(cards.Count == 2, "both cards are listed");
        Check(cards.Single(card => card.Flags.HasFlag(ModelFlags.MaterialMaps)).Guid == Card('B').Guid, "their flags");
    }

    static void With(char card, Action<Model> run)
    {
        using (var model = new Model(Card(card)))
        {
            run(model);
        }
    }

    static void Main(string[] args)
    {
        var cases = new Dictionary<string, Action>
        {
            ["options"] = () => With('A', Options),
            ["adapters"] = () => With('C', Adapters),
            ["material"] = () => With('A', Material),
            ["video"] = () => With('C', Video),
            ["ticks_and_cancels"] = () => With('A', TicksAndCancels),
            ["errors"] = () => With('C', Errors),
            ["planning"] = Planning,
        };
        cases[args[0]]();
    }
}
