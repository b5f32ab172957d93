using System;
using System.Runtime.InteropServices;

namespace Rushlight
{
    public enum JobState { Running, Done, Blocked, Cancelled, Failed }

    public enum JobStage : uint
    {
        Other, EncodingText, EncodingImage, Sampling, Decoding, Upscaling, MakingMaps, Saving, Loading,
    }

    public struct JobStatus
    {
        /// <summary>Of the whole job, for a progress bar. It never falls, and is 1 only on success.</summary>
        public float Fraction;
        public JobStage Stage;
        /// <summary>The index in the batch of the picture that is being made, or was made last.</summary>
        public int PictureIndex;
        /// <summary>That picture's. A request with these two makes it again.</summary>
        public long Seed;
        /// <summary>-1 unless it is a variation.</summary>
        public long VariationSeed;
    }

    public sealed class RushlightException : Exception
    {
        /// <summary>The NvigiResult.</summary>
        public readonly uint Result;

        internal RushlightException(uint result, string action, string reason)
            : base("rushlight cannot " + action + ": " + reason)
        {
            Result = result;
        }

        /// <summary>Whether the model card's filter has blocked the prompt or the picture.</summary>
        public bool IsBlocked => Result == Nvigi.ResultBlocked;

        // The message is this thread's, and the next failure replaces it.
        internal static void Check(uint result, string action)
        {
            if (result != Nvigi.ResultOk)
            {
                throw new RushlightException(result, action, NativeMemory.ReadUtf8(Nvigi.rushlightGetLastError()));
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
            IntPtr buffer = Nvigi.Read<Nvigi.CpuData>(image.bytes).buffer;
            byte[] pixels = NativeMemory.ReadBytes(buffer, image.w * image.h * image.c);
            return new Picture { Width = image.w, Height = image.h, Channels = image.c, Pixels = pixels };
        }
    }

    /// <summary>Bytes in the library's memory, which live until their job is disposed of.</summary>
    public class JobBuffer
    {
        public readonly IntPtr Data;
        public readonly int Length;
        readonly Job job;

        internal JobBuffer(Job job, IntPtr data, long length)
        {
            this.job = job;
            Data = data;
            Length = checked((int)length);
        }

        public byte[] ToArray()
        {
            job.CheckNotDisposed();
            return NativeMemory.ReadBytes(Data, Length);
        }
    }

    public sealed class VideoFrames
    {
        public readonly int Width;
        public readonly int Height;
        public readonly int Fps;
        /// <summary>RGB bytes, the top row first.</summary>
        public readonly JobBuffer[] Frames;

        internal VideoFrames(Job job, Nvigi.Video video)
        {
            Width = (int)video.width;
            Height = (int)video.height;
            Fps = (int)video.fps;
            Frames = new JobBuffer[video.numFrames];
            for (int index = 0; index < Frames.Length; index++)
            {
                IntPtr frame = Marshal.ReadIntPtr(video.frames, index * IntPtr.Size);
                Frames[index] = new JobBuffer(job, frame, 3L * Width * Height);
            }
        }
    }
}
