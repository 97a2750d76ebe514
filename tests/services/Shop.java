import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import org.apache.catalina.startup.Tomcat;

/** A servlet in Tomcat. Each path but / makes one kind of trouble. */
public class Shop extends HttpServlet {
    private static final long serialVersionUID = 1;
    static final List<int[]> CATALOGUE = new ArrayList<>();
    static volatile long sum;

    static void priceEveryBasket(long milliseconds) {
        for (long end = System.nanoTime() + milliseconds * 1_000_000; System.nanoTime() < end; ) {
            for (int item = 0; item < 10_000; item++) sum += item;
        }
    }

    static void reloadPrices() {
        synchronized (CATALOGUE) {
            priceEveryBasket(600);
        }
    }

    @Override
    protected void doGet(HttpServletRequest request, HttpServletResponse reply) throws IOException {
        switch (request.getRequestURI()) {
            case "/gc" -> System.gc();
            case "/compute" -> priceEveryBasket(600);
            case "/hold" -> new Thread(Shop::reloadPrices, "reloader").start();
            default -> {
                synchronized (CATALOGUE) {
                    sum += CATALOGUE.size();
                }
            }
        }
        reply.setContentLength(2);
        reply.getWriter().write("ok");
    }

    public static void main(String[] arguments) throws Exception {
        for (int item = 0; item < 12_000_000; item++) CATALOGUE.add(new int[2]);
        for (int round = 0; round < 300; round++) priceEveryBasket(1);
        var tomcat = new Tomcat();
        tomcat.setPort(Integer.parseInt(arguments[0]));
        tomcat.getConnector().setProperty("address", "127.0.0.1");
        tomcat.getConnector().setProperty("maxKeepAliveRequests", "-1");
        Tomcat.addServlet(tomcat.addContext("", null), "shop", new Shop()).addMapping("/");
        tomcat.start();
        tomcat.getServer().await();
    }
}
