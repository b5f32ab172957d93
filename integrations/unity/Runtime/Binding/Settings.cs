using System;
using System.Collections.Generic;
using System.IO;

namespace Rushlight
{
    public enum Backend { Cpu, Cuda, Vulkan, D3D12 }

    /// <summary>Whose channel packing and direction of normals a material follows.</summary>
    public enum Preset : uint { Gltf, Unreal, Unity, Godot }

    public enum MapFileFormat : uint { Png, Ktx2, Dds }

    /// <summary>Whose work comes first on a GPU.</summary>
    public enum GpuScheduling : uint { ComputeFirst, Balance, GraphicsFirst }

    public enum SampleMethod
    {
        Default = -1, Euler, EulerA, Heun, Dpm2, Dpmpp2sA, Dpmpp2m, Dpmpp2mV2, Ipndm, IpndmV, Lcm, DdimTrailing,
        Tcd, ResMultistep, Res2s, ErSde, EulerCfgPp, EulerACfgPp, EulerGe,
    }

    public enum SigmaScheduler
    {
        Default = -1, Discrete, Karras, Exponential, Ays, Gits, SgmUniform, Simple, Smoothstep, KlOptimal, Lcm,
        BongTangent, Ltx2, LogitNormal, Flux2, Flux, Beta,
    }

    /// <summary>Work that paces itself, to one slice in every frame. A slice of 0 is no budget.</summary>
    [Serializable]
    public struct FrameShare
    {
        public float SliceMs;
        public float FrameMs;
    }

    /// <summary>In pixels.</summary>
    [Serializable]
    public struct OutpaintMargins
    {
        public uint Left;
        public uint Top;
        public uint Right;
        public uint Bottom;
    }

    [Serializable]
    public sealed class LoraSettings
    {
        /// <summary>Absolute, or relative to the model card's folder.</summary>
        public string Path = "";
        public float Strength = 1;
    }

    [Serializable]
    public sealed class ModelSettings
    {
        /// <summary>The folder that `rushlight card` wrote to.</summary>
        public string Repository = "models";
        /// <summary>What `rushlight card` printed.</summary>
        public string Guid = "";
        public Backend Backend = Backend.Cpu;
        /// <summary>That of its pictures. 256 is the demo model's.</summary>
        public int Width = 256;
        public int Height = 256;
        /// <summary>The memory budget in GiB, such as "2" or "cpu=1.5". Empty is none.</summary>
        public string MaxVram = "";
        /// <summary>0 leaves a quarter of the cores to the game.</summary>
        public int Threads;
        /// <summary>These three are as the command line's --backend, --params-backend and --stream-layers.</summary>
        public string Placement = "";
        public string ParamsPlacement = "";
        public bool StreamLayers;
        /// <summary>In latent pixels. With 0 the VAE is tiled only if memory needs it.</summary>
        public int VaeTileSize;
        /// <summary>Decodes video in tiles of time.</summary>
        public bool TemporalTiling;
        /// <summary>It paces the loading and the warm-up, and no later job.</summary>
        public FrameShare LoadingBudget;

        /// <summary>A copy whose repository, if it is relative, is in that folder.</summary>
        public ModelSettings In(string folder)
        {
            var copy = (ModelSettings)MemberwiseClone();
            copy.Repository = Path.Combine(folder, Repository);
            return copy;
        }
    }

    [Serializable]
    public sealed class Request
    {
        public string Prompt = "";
        public string NegativePrompt = "";
        /// <summary>The prompts have no syntax, as a player's must not.</summary>
        public bool Literal = true;
        /// <summary>These two are the demo model's.</summary>
        public int Steps = 20;
        public float CfgScale = 3;
        public SampleMethod SampleMethod = SampleMethod.Default;
        public SigmaScheduler Scheduler = SigmaScheduler.Default;
        /// <summary>1 is the layer that the model was trained with, and 2 the last but one.</summary>
        public int ClipSkip = 1;
        /// <summary>With eight steps or more, trades some detail for time.</summary>
        public bool Fast;
        /// <summary>The picture tiles along that axis. A material has its own.</summary>
        public bool CircularX;
        public bool CircularY;
        public List<LoraSettings> Loras = new List<LoraSettings>();

        /// <summary>-1 is a new one each time, which <see cref="Job.Status"/> has.</summary>
        public long Seed = -1;
        /// <summary>Varies the seed's picture, from 0 for not at all to 1.</summary>
        public float VariationStrength;
        public long VariationSeed = -1;
        /// <summary>Each later picture adds 1 to the seed or, in a variation, to that seed.</summary>
        public int BatchCount = 1;

        /// <summary>The picture to start from, or to edit. It and the other pictures are copied.</summary>
        [NonSerialized]
        public Picture Image;
        /// <summary>How much of that is redrawn, from 0 to 1.</summary>
        public float Strength = 0.6f;
        /// <summary>The image is inpainted where this is white.</summary>
        [NonSerialized]
        public Picture Mask;
        /// <summary>The standard deviation of a blur of the mask's edge, in pixels.</summary>
        public float MaskBlur;
        public bool InvertMask;
        /// <summary>The model sees only the masked area and MaskPadding pixels around it.</summary>
        public bool OnlyMasked;
        public int MaskPadding;
        public OutpaintMargins Outpaint;
        /// <summary>It needs a model card with a control_net.</summary>
        [NonSerialized]
        public Picture ControlImage;
        public float ControlStrength = 0.9f;

        /// <summary>For <see cref="Job.TakePreview"/>. It needs a model card with a taesd.</summary>
        public bool Previews;
        /// <summary>For a job that is not ticked.</summary>
        public FrameShare Budget;
        /// <summary>The job works only when <see cref="Job.Tick"/> is called.</summary>
        public bool Ticked;
    }

    [Serializable]
    public sealed class MaterialSettings
    {
        /// <summary>The side of its textures, or 0 for the size of the model's pictures.</summary>
        public int Size;
        public Preset Preset = Preset.Unity;
        /// <summary>Block compression, for a desktop GPU.</summary>
        public bool Compress;
        /// <summary>Makes textures with mipmaps, beside the plain maps. Compress implies it.</summary>
        public bool Pack = true;
        public bool CircularX = true;
        public bool CircularY = true;
        /// <summary>Empty, or where the job also writes the material's files.</summary>
        public string Folder = "";
        /// <summary>What those are named after. Empty is the prompt.</summary>
        public string Name = "";
        public MapFileFormat Format = MapFileFormat.Png;
    }

    [Serializable]
    public sealed class VideoSettings
    {
        /// <summary>For these two, 0 is the model's own.</summary>
        public int Frames;
        public int Fps;
        /// <summary>The last frame leads into the first.</summary>
        public bool Looping;
        /// <summary>The picture to end on. The request's image is the one to start on.</summary>
        [NonSerialized]
        public Picture EndImage;
    }
}
