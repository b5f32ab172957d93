// Generates a picture through the C# binding, and writes it as a PPM file. Compile it together with
// the files of the Unity package's Runtime/Binding, which need nothing of Unity.
//
//   Txt2Img REPOSITORY GUID PROMPT OUTPUT.ppm
using System;
using System.IO;
using System.Linq;
using System.Text;
using System.Threading;
using Rushlight;

static class Txt2Img
{
    static int Main(string[] args)
    {
        if (args.Length != 4)
        {
            Console.Error.WriteLine("usage: Txt2Img REPOSITORY GUID PROMPT OUTPUT.ppm");
            return 2;
        }
        var request = new Request { Prompt = args[2], Steps = 8, CfgScale = 1, Seed = 42 };
        using (var model = new Model(new ModelSettings { Repository = args[0], Guid = args[1] }))
        using (Job job = model.Start(request))
        {
            while (job.Poll() == JobState.Running)
            {
                Console.Write($"\r{job.Status.Fraction:P0}");
                Thread.Sleep(16);
            }
            if (job.Poll() != JobState.Done)
            {
                Console.Error.WriteLine(job.Error.Message);
                return 1;
            }
            Console.WriteLine($"\rmade with the seed {job.Status.Seed}");
            Picture picture = job.GetPicture();
            byte[] header = Encoding.ASCII.GetBytes($"P6\n{picture.Width} {picture.Height}\n255\n");
            File.WriteAllBytes(args[3], header.Concat(picture.Pixels).ToArray());
            return 0;
        }
    }
}
