using System;
using System.Runtime.InteropServices;

namespace Rushlight
{
    public enum JobState { Running, Done, Blocked, Cancelled, Failed }

    public enum TexelFormat : uint { Rgba8, R8, Bc7, Bc5, Bc4 }

    public sealed class RushlightException : Exception
    {
        /// <summary>The NvigiResult.</summary>
        public readonly uint Result;

        RushlightException(uint result, string message) : base(message)
        {
            Result = result;
        }

        /// <summary>Whether the model card's filter has blocked the prompt.</summary>
        public bool IsBlocked => Result == Nvigi.ResultBlocked;

        internal static void Check(uint result, string action)
        {
            if (result != Nvigi.ResultOk)
            {
                throw new RushlightException(result, "rushlight cannot " + action + ": its log says why");
            }
        }
    }

    /// <summary>RGB or RGBA bytes, the top row first.</summary>
    public sealed class Picture
    {
        public int Width;
        public int Height;
        public int Channels;
        public byte[] Pixels;

        internal static Picture Copy(IntPtr address)
        {
            var image = Nvigi.Read<Nvigi.InferenceDataImage>(address);
            var pixels = new byte[image.w * image.h * image.c];
            Marshal.Copy(Nvigi.Read<Nvigi.CpuData>(image.bytes).buffer, pixels, 0, pixels.Length);
            return new Picture { Width = image.w, Height = image.h, Channels = image.c, Pixels = pixels };
        }
    }

    /// <summary>Every mipmap level, the largest first. Each starts with its top row.</summary>
    public sealed class MapTexture
    {
        /// <summary>It lives until its job is disposed of.</summary>
        public readonly IntPtr Data;
        public readonly int Length;
        public readonly int MipLevels;
        public readonly TexelFormat Format;
        public readonly bool IsSrgb;

        internal MapTexture(Nvigi.Texture texture)
        {
            Data = texture.data;
            Length = checked((int)texture.sizeInBytes);
            MipLevels = (int)texture.mipLevels;
            Format = texture.format;
            IsSrgb = texture.srgb != 0;
        }
    }

    public sealed class MaterialMaps
    {
        public readonly int Width;
        public readonly int Height;
        /// <summary>The height map's range, as a fraction of the longer side.</summary>
        public readonly float HeightScale;
        public readonly MapTexture Albedo;
        public readonly MapTexture Normal;
        /// <summary>Unity's mask map, or else occlusion, roughness and metallic.</summary>
        public readonly MapTexture Packed;
        public readonly MapTexture HeightMap;

        internal MaterialMaps(Nvigi.Material material)
        {
            Width = (int)material.width;
            Height = (int)material.height;
            HeightScale = material.heightScale;
            Albedo = new MapTexture(material.albedoTexture);
            Normal = new MapTexture(material.normalTexture);
            Packed = new MapTexture(material.packedTexture);
            HeightMap = new MapTexture(material.heightTexture);
        }
    }
}
