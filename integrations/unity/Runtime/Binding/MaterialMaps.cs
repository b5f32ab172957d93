using System;

namespace Rushlight
{
    public enum TexelFormat : uint { Rgba8, R8, Bc7, Bc5, Bc4 }

    /// <summary>Every mipmap level, the largest first. Each starts with its top row.</summary>
    public sealed class MapTexture : JobBuffer
    {
        public readonly int MipLevels;
        public readonly TexelFormat Format;
        public readonly bool IsSrgb;

        MapTexture(Job job, Nvigi.Texture texture) : base(job, texture.data, (long)texture.sizeInBytes)
        {
            MipLevels = (int)texture.mipLevels;
            Format = texture.format;
            IsSrgb = texture.srgb != 0;
        }

        internal static MapTexture OrNull(Job job, Nvigi.Texture texture)
        {
            return texture.data == IntPtr.Zero ? null : new MapTexture(job, texture);
        }
    }

    /// <summary>Each map by itself, without mipmaps and with its top row first.</summary>
    public sealed class PlainMaps
    {
        /// <summary>These three are RGB: the lit picture and the albedo in sRGB, and normals with Y up.</summary>
        public readonly JobBuffer Picture;
        public readonly JobBuffer Albedo;
        public readonly JobBuffer Normal;
        /// <summary>These three have one byte for each pixel.</summary>
        public readonly JobBuffer Roughness;
        public readonly JobBuffer Metallic;
        public readonly JobBuffer Occlusion;
        /// <summary>One ushort for each pixel.</summary>
        public readonly JobBuffer HeightMap;

        internal PlainMaps(Job job, Nvigi.Material material)
        {
            long pixels = (long)material.width * material.height;
            Picture = new JobBuffer(job, material.picture, 3 * pixels);
            Albedo = new JobBuffer(job, material.albedo, 3 * pixels);
            Normal = new JobBuffer(job, material.normal, 3 * pixels);
            Roughness = new JobBuffer(job, material.roughness, pixels);
            Metallic = new JobBuffer(job, material.metallic, pixels);
            Occlusion = new JobBuffer(job, material.occlusion, pixels);
            HeightMap = new JobBuffer(job, material.heightMap, sizeof(ushort) * pixels);
        }
    }

    public sealed class MaterialMaps
    {
        public readonly int Width;
        public readonly int Height;
        /// <summary>The height map's range, as a fraction of the longer side.</summary>
        public readonly float HeightScale;
        /// <summary>The four textures are null unless the material was packed.</summary>
        public readonly MapTexture Albedo;
        public readonly MapTexture Normal;
        /// <summary>Unity's mask map, or else occlusion, roughness and metallic.</summary>
        public readonly MapTexture Packed;
        public readonly MapTexture HeightMap;
        public readonly PlainMaps Plain;
        /// <summary>What was written, if there was a folder.</summary>
        public readonly string[] Files;

        internal MaterialMaps(Job job, Nvigi.Material material)
        {
            Width = (int)material.width;
            Height = (int)material.height;
            HeightScale = material.heightScale;
            Albedo = MapTexture.OrNull(job, material.albedoTexture);
            Normal = MapTexture.OrNull(job, material.normalTexture);
            Packed = MapTexture.OrNull(job, material.packedTexture);
            HeightMap = MapTexture.OrNull(job, material.heightTexture);
            Plain = new PlainMaps(job, material);
            Files = new string[material.numFiles];
            for (int index = 0; index < Files.Length; index++)
            {
                Files[index] = NativeMemory.ReadUtf8(material.utf8Files, index);
            }
        }
    }
}
