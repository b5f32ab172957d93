using System;
using System.IO;

namespace Rushlight
{
    public enum Backend { Cpu, Cuda, Vulkan, D3D12 }

    /// <summary>Whose channel packing and direction of normals a material follows.</summary>
    public enum Preset : uint { Gltf, Unreal, Unity, Godot }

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
        /// <summary>-1 follows the clock.</summary>
        public long Seed = -1;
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
    }
}
