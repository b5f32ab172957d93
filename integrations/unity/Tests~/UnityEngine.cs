// Stands in for the few parts of Unity that the package uses, and records what is done to them.
using System;
using System.Collections.Generic;
using System.Runtime.InteropServices;

namespace UnityEngine
{
    public class MonoBehaviour { }

    public class AddComponentMenuAttribute : Attribute
    {
        public AddComponentMenuAttribute(string menu) { }
    }

    public class TooltipAttribute : Attribute
    {
        public TooltipAttribute(string text) { }
    }

    public static class Application
    {
        public static string streamingAssetsPath;
    }

    public static class Debug
    {
        public static void LogWarning(object message) => Console.WriteLine(message);
    }

    public struct Vector2
    {
        public float x;
        public float y;

        public Vector2(float x, float y)
        {
            this.x = x;
            this.y = y;
        }
    }

    public enum TextureFormat { RGBA32, R8, BC7, BC5, BC4 }

    public class Texture2D
    {
        public readonly int width;
        public readonly TextureFormat format;
        public readonly bool isLinear;
        public byte[] Raw;

        public Texture2D(int width, int height, TextureFormat format, bool mipChain, bool linear)
        {
            this.width = width;
            this.format = format;
            isLinear = linear;
        }

        public void LoadRawTextureData(IntPtr data, int size)
        {
            Raw = new byte[size];
            Marshal.Copy(data, Raw, 0, size);
        }

        public void Apply(bool updateMipmaps, bool makeNoLongerReadable) { }
    }

    public class Material
    {
        public readonly Dictionary<string, object> Properties = new Dictionary<string, object>();
        readonly Dictionary<string, Vector2> scales = new Dictionary<string, Vector2>();

        public Material(params string[] properties)
        {
            Array.ForEach(properties, name => Properties[name] = null);
        }

        public Material(Material source)
        {
            Properties = new Dictionary<string, object>(source.Properties);
        }

        public bool HasProperty(string name) => Properties.ContainsKey(name);
        public void SetFloat(string name, float value) => Properties[name] = value;
        public void SetTexture(string name, Texture2D value) => Properties[name] = value;
        public void SetTextureScale(string name, Vector2 scale) => scales[name] = scale;
        public Vector2 GetTextureScale(string name) => scales.ContainsKey(name) ? scales[name] : new Vector2(1, 1);
        public void EnableKeyword(string keyword) { }
    }

    public class Renderer
    {
        public Material sharedMaterial;
    }
}
