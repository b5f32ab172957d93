using UnityEngine;

namespace Rushlight
{
    /// <summary>Puts a material's maps on Unity's lit shaders: Standard, URP's and HDRP's.</summary>
    public static class LitMaterial
    {
        static readonly string[] AlbedoSlots = { "_MainTex", "_BaseMap", "_BaseColorMap" };
        static readonly string[] NormalSlots = { "_BumpMap", "_NormalMap" };
        static readonly string[] MaskSlots = { "_MetallicGlossMap", "_OcclusionMap", "_MaskMap" };
        // What those shaders multiply the mask map's channels by.
        static readonly string[] Factors = { "_GlossMapScale", "_Smoothness", "_Metallic" };
        static readonly string[] Keywords =
        {
            "_NORMALMAP", "_METALLICGLOSSMAP", "_METALLICSPECGLOSSMAP", "_OCCLUSIONMAP", "_MASKMAP",
        };

        /// <summary>A copy of the template with these maps, which have the Unity preset.</summary>
        public static Material From(Material template, MaterialMaps maps)
        {
            var material = new Material(template);
            Assign(material, AlbedoSlots, ToTexture(maps, maps.Albedo));
            Assign(material, NormalSlots, ToTexture(maps, maps.Normal));
            Assign(material, MaskSlots, ToTexture(maps, maps.Packed));
            foreach (string factor in Factors)
            {
                if (material.HasProperty(factor))
                {
                    material.SetFloat(factor, 1);
                }
            }
            foreach (string keyword in Keywords)
            {
                material.EnableKeyword(keyword);
            }
            return material;
        }

        /// <summary>It is upside down, since Unity's first row is the bottom one.</summary>
        public static Texture2D ToTexture(MaterialMaps maps, MapTexture map)
        {
            var texture = new Texture2D(maps.Width, maps.Height, FormatOf(map.Format), true, !map.IsSrgb);
            texture.LoadRawTextureData(map.Data, map.Length);
            texture.Apply(false, true);
            return texture;
        }

        // The tiling turns the texture the right way up.
        static void Assign(Material material, string[] slots, Texture2D texture)
        {
            foreach (string slot in slots)
            {
                if (material.HasProperty(slot))
                {
                    Vector2 tiling = material.GetTextureScale(slot);
                    material.SetTexture(slot, texture);
                    material.SetTextureScale(slot, new Vector2(tiling.x, -System.Math.Abs(tiling.y)));
                }
            }
        }

        static TextureFormat FormatOf(TexelFormat format)
        {
            switch (format)
            {
                case TexelFormat.R8:
                    return TextureFormat.R8;
                case TexelFormat.Bc7:
                    return TextureFormat.BC7;
                case TexelFormat.Bc5:
                    return TextureFormat.BC5;
                case TexelFormat.Bc4:
                    return TextureFormat.BC4;
                default:
                    return TextureFormat.RGBA32;
            }
        }
    }
}
