// Runs the component's frames against the real library.
//
//   MakerTest REPOSITORY GUID ALBEDO.dds
//
// The card's filter blocks "lava". ALBEDO.dds is that of
// `rushlight texture -p "red brick wall" -s 1 --steps 4 --format dds`.
using System;
using System.IO;
using System.Linq;
using System.Reflection;
using System.Threading;
using Rushlight;
using UnityEngine;

static class MakerTest
{
    const int DdsHeaderLength = 148;

    static void Check(bool holds, string claim)
    {
        if (!holds)
        {
            throw new Exception("failed: " + claim);
        }
    }

    static void Send(MaterialMaker maker, string message)
    {
        var flags = BindingFlags.Instance | BindingFlags.NonPublic;
        typeof(MaterialMaker).GetMethod(message, flags).Invoke(maker, null);
    }

    static void RunFrames(MaterialMaker maker, int limit = 20000)
    {
        for (int frame = 0; frame < limit && maker.IsBusy; frame++)
        {
            float before = maker.Progress;
            Send(maker, "Update");
            Check(maker.Progress >= before, "the progress never falls");
            Thread.Sleep(10);
        }
    }

    static void Main(string[] args)
    {
        Application.streamingAssetsPath = Path.GetFullPath(args[0]);
        var maker = new MaterialMaker
        {
            Template = new Material("_BaseMap", "_BumpMap", "_MetallicGlossMap", "_Smoothness"),
            Target = new Renderer(),
        };
        string events = "";
        maker.MaterialReady += _ => events += "ready ";
        maker.Blocked += () => events += "blocked ";
        maker.Failed += _ => events += "failed ";
        maker.Model.Repository = ".";

        maker.Model.Guid = "{00000000-0000-0000-0000-000000000000}";
        maker.Generate("sand");
        RunFrames(maker);
        Check(maker.LastError.Contains("has no card"), "a missing card is named: " + maker.LastError);
        maker.Model.Guid = args[1];
        maker.Generate("hot lava");
        RunFrames(maker);
        Check(maker.LastError.Contains("lava"), "a blocked word is named: " + maker.LastError);
        maker.Request.Steps = 1000;
        maker.Generate("sand");
        RunFrames(maker, 20);
        Check(maker.Progress < 1, "a long job is not finished");
        maker.Request.Steps = 4;
        maker.Request.Seed = 1;
        maker.Settings.Compress = true;
        maker.Generate("red brick wall");
        RunFrames(maker);
        Check(events == "failed blocked ready ", "the events, not " + events);
        Check(maker.LoadingProgress == 1 && maker.Progress == 1, "both fractions end at 1");
        Check(maker.LastSeed == 1, "the seed is reported");

        Material material = maker.Target.sharedMaterial;
        var albedo = (Texture2D)material.Properties["_BaseMap"];
        var normal = (Texture2D)material.Properties["_BumpMap"];
        Check(albedo.width == 256 && albedo.format == TextureFormat.BC7 && !albedo.isLinear, "the albedo's format");
        Check(normal.format == TextureFormat.BC5 && normal.isLinear, "the normals' format");
        Check(albedo.Raw.SequenceEqual(File.ReadAllBytes(args[2]).Skip(DdsHeaderLength)), "the command's blocks");
        Check(material.GetTextureScale("_BaseMap").y < 0, "it is the right way up");
        Check(!material.HasProperty("_MaskMap"), "only the shader's own slots are set");
        Send(maker, "OnDestroy");
        // The model is disposed of on another thread.
        Thread.Sleep(500);
        Console.WriteLine("ok");
    }
}
