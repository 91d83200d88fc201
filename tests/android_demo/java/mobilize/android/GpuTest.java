package mobilize.android;

import static mobilize.support.Phone.assertFails;
import static mobilize.support.Phone.await;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNotEquals;

import java.nio.file.Files;
import java.nio.file.attribute.FileTime;
import java.util.List;
import mobilize.support.Known;
import mobilize.support.Phone;
import org.junit.Rule;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;

/** On software Vulkan. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class GpuTest {
    @Rule public final Phone phone = new Phone();

    @Test
    public void theGpuGetsTheBundlesCapAndNotItsOwn() throws Exception {
        Model model = phone.load("gpu");
        assertEquals(model.gpuFailure, Backend.GPU, model.backend);
        Chat chat = model.chat();
        assertFails(MobilizeException.Kind.CONTEXT_FULL, "4400", chat.send("7".repeat(4300), chunk -> {}));
        assertEquals(4400, chat.usage().contextTokens);
    }

    @Test
    public void eachChatSamplesAsItAsksWhateverTheTrialAndTheLastChatDid() throws Exception {
        Model model = phone.load("gpu");
        String greedy = Phone.answer(model);
        ReplyOptions limit = new ReplyOptions().maxTokens(24);
        Chat hot = model.chat(new ChatOptions().temperature(50));
        assertNotEquals(greedy, await(hot.send("Say it: one two one two one", limit, chunk -> {})).text);
        assertEquals(greedy, Phone.answer(model));
    }

    @Test
    public void fromPacksItAnswersTheSameAfterAnUpdateOrAFallback() throws Exception {
        Source file = Source.file(Known.bundle("gpu"));
        LoadOptions onCpu = new LoadOptions().backend(Backend.CPU);
        String gpu = phone.answer(file);
        String cpu = phone.answer(file, onCpu);
        await(Model.delete(phone.context, file));
        PacksTest.install(phone, PacksTest.listing("gpu"), Known.bytes("gpu"), 3);
        assertEquals(List.of(gpu, gpu), List.of(phone.answer(Source.packs()), phone.answer(Source.packs())));
        assertNotEquals(-1, Files.mismatch(phone.file("model.litertlm"), Known.bundle("gpu").toPath()));
        phone.updateTheApp(5);
        assertEquals(gpu, phone.answer(Source.packs()));
        assertEquals(List.of(), phone.files("gpu-failed.json"));

        Files.writeString(phone.file("GPU.seal").resolveSibling("GPU.loading"), "{\"count\": 2}");
        assertEquals(cpu, phone.answer(Source.packs()));
        phone.file("gpu-failed.json");
        assertEquals(List.of(), phone.files("GPU.seal"));
    }

    @Test
    public void itsCacheIsUsedAgain() throws Exception {
        Source source = Source.file(Known.bundle("gpu"));
        String first = phone.answer(source);
        Files.setLastModifiedTime(phone.file("GPU.seal"), FileTime.fromMillis(1000));
        assertEquals(first, phone.answer(source));
        assertEquals(1000, Files.getLastModifiedTime(phone.file("GPU.seal")).toMillis());
    }
}
